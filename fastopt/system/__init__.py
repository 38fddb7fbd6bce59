"""What depends on the operating system: files, signals and the number of threads."""
