load_from:
  - python_module:
      module_name: example_repo.definitions
      location_name: example_repo
