"""What the service keeps and answers with. These types are also the REST API's schema."""
