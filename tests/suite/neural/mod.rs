//! Encodings, and networks inside the user's own shaders.

mod encodings;
mod random_rows;
mod shaders;
mod sparse;
