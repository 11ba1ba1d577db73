"""Questions about distributions: tests, mean embeddings and likelihood-free inference."""
