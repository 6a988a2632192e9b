"""Options, declared once, and YAML files of settings."""
