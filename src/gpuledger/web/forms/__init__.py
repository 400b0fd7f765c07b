"""The forms by which people change the books in a browser. `routes` has the steps that they all go through."""
