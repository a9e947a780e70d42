name: coalscope
display_name: coalscope
contributions:
  commands:
    - id: coalscope.label
      title: Label images
      python_name: coalscope.gui.plugin:PluginWidget
  widgets:
    - command: coalscope.label
      display_name: Label images
