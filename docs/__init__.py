"""The manual, and the scripts that write its generated parts."""
