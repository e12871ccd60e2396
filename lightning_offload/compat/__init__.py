"""The private names of other libraries that the package uses, so that an upgrade is checked in one place."""
