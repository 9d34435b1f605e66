"""All that opens what users stored with earlier releases, and the names under which this one stores its objects."""
