"""One module for each kind of upstream. `gateway.drains.destination` says what they must do."""
