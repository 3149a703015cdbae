"""Moved to `Source.is_local`."""

from operator import attrgetter

is_here = attrgetter("is_local")
