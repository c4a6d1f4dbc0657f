"""From what users have to what the engine needs. All validation is here, once."""
