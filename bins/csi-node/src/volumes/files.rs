//! Reads and writes the files in a volume.
//!
//! The Pod can write here too, and could plant links. Every path is therefore resolved inside the
//! volume, and a file is only ever created anew and then renamed into place.

pub mod hostile;
pub mod inspect;
pub mod issued;
pub mod provided;
mod set;
