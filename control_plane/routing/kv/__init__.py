"""A model of each target's KV memory, used to avoid evicting conversations that will continue."""
