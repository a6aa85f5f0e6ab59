"""Writes a model as GGUF, for llama.cpp and Ollama. `export.py` joins the parts."""
