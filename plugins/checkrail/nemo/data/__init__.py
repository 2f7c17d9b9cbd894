"""Reading speech data: manifests, audio headers and token counts."""
