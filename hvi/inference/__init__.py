"""The objective, and everything that runs it: fitting, prediction and sampling."""
