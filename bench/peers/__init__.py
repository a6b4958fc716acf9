"""What users run today. Each module but `plain` adapts one package, and imports it only when it is called."""
