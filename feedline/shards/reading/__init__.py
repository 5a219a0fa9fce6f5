"""Reading batches from mapped tars."""
