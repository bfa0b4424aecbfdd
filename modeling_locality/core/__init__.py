"""What every other subpackage builds on: errors, option parsing, stored files, devices and progress bars."""
