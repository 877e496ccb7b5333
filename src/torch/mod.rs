//! PyTorch's C++ objects. Their layouts differ between releases, so each is found by what must hold in it.

mod classes;
mod tensor;

pub use classes::{Class, class_name};
pub use tensor::{Storage, Tensor, gradient_offset};
