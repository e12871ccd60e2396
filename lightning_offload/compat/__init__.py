"""The private names of torch and of Lightning that the package uses, so that an upgrade is checked in one place."""
