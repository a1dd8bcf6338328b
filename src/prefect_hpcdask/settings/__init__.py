"""Arguments, profiles and units. All validation happens here, once."""
