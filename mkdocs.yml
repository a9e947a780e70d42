site_name: coalscope
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [style.css]
exclude_docs: "*.py"
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
plugins:
  - search
  - markdown-exec
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            filters: ["!^_"]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: true
            show_source: false
nav:
  - Getting started: index.md
  - Guides:
      - guides/composition.md
      - guides/coke.md
      - guides/reflectance.md
      - guides/laboratory.md
      - guides/new-images.md
      - guides/large-images.md
      - guides/patches.md
      - guides/papers.md
  - Reference:
      - reference/commands.md
      - reference/window.md
      - reference/files.md
      - reference/report.md
      - reference/model-files.md
      - reference/api.md
  - Methods:
      - methods/segmentation.md
      - methods/light.md
      - methods/measurements.md
      - methods/texture.md
  - benchmarks.md
  - contributing.md
