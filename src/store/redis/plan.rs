//! A script's plan is a row of doubles. codec.rs gives the layout.

pub fn put<const N: usize>(plan: &mut Vec<u8>, numbers: [i64; N]) {
    plan.extend_from_slice(numbers.map(|number| (number as f64).to_le_bytes()).as_flattened());
}
