"""Reads sources while they are trained on, in bounded memory."""
