"""Text output: tables, model cards, batch files and the Evidence tab's conclusions."""
