"""`context-proxy check --live`: a few small requests to each route's real provider."""
