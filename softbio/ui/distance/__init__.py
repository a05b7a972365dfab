"""The Distance tab."""
