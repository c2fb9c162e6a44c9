"""Makes pytest put this folder on sys.path, so that the subfolders can import its helpers."""
