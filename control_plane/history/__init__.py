"""What has happened, to the fleet and to single requests, in bounded memory."""
