"""Events, interactions and the catalogue as DataFrames."""
