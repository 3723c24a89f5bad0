"""What stands between the routes and the engines: the queue of each model, and several models on one server."""
