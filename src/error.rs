//! Why a setting was refused.

use std::fmt;

/// The reason alone: the JS layer adds the option's name, its value and a right form.
#[derive(Debug, PartialEq, Eq)]
pub struct Invalid(pub String);

impl Invalid {
    pub fn new(reason: impl fmt::Display) -> Self {
        Self(reason.to_string())
    }
}
