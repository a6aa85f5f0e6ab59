"""The types that the other folders exchange: records, media and samples."""
