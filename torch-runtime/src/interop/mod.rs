//! The engine's buffers, textures and command encoder.

mod buffer;
mod record;
mod shader_fn;
mod texture;

pub use buffer::BufferRange;
pub use texture::{ColorSpace, ImageLayout, TextureOptions};
