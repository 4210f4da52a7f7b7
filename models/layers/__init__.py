"""The modules of a decoder layer. Weights keep Hugging Face's [out, in] layout."""
