//! Encodings, and networks inside the user's own shaders.

mod encodings;
mod sparse;
