"""Tables, saved models and other libraries' formats."""
