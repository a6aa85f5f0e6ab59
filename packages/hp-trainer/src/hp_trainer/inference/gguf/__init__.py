"""`export --format gguf`: a model for llama.cpp and Ollama, written with llama.cpp's `gguf` package."""
