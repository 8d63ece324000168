"""Tables, summaries and figures of a study's runs."""
