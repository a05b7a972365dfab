"""The Gradio page. No other package imports Gradio."""
