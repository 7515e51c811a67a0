//! Code that must compile without a warning, and then behave. `tests/downstream` builds it too.

mod contracts;
mod derive;
mod drop_order;
mod functions;
mod idioms;
mod rewriting;
mod spans;
