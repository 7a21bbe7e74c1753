//! Completes Cooper's 429 with the wait, which Cooper keeps only in the message.

use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use serde_json::Value;

/// Cooper's refusal is about 90 bytes. This leaves room for a long message of the app's own.
pub const LARGEST: usize = 16 * 1024;

/// A JavaScript timer holds 2^31 - 1 ms. Given more, clients such as got and axios-retry retry at once.
const LONGEST_RETRY_AFTER: u64 = 2_147_483;

pub fn may_be_one<B>(response: &Response<B>) -> bool {
    let header = |name| response.headers().get(name).map(HeaderValue::as_bytes);
    response.status() == StatusCode::TOO_MANY_REQUESTS
        && header(CONTENT_ENCODING).is_none_or(|coding| coding == b"identity")
        && header(CONTENT_TYPE)
            .and_then(|kind| kind.split(|byte| *byte == b';').next())
            .is_some_and(|kind| kind.trim_ascii().eq_ignore_ascii_case(b"application/json"))
}

/// The last wait is the limiter's. An app's own message may come before it.
fn wait_in(message: &str) -> Option<u64> {
    let waits = message.split("Try again in ").skip(1).filter_map(|rest| {
        let (digits, _) = rest.split_once("s.")?;
        let is_number = digits.len() <= 15 && digits.bytes().all(|byte| byte.is_ascii_digit());
        digits.parse().ok().filter(|_| is_number)
    });
    waits.last()
}

/// The seconds for `Retry-After`, and the body with the true wait in `error.retryAfter`, if this is a `RATE_LIMITED`
/// error that gives a wait.
pub fn complete(body: &[u8]) -> Option<(u64, Vec<u8>)> {
    let mut json: Value = serde_json::from_slice(body).ok()?;
    let error = json.get_mut("error").filter(|error| error["code"] == "RATE_LIMITED")?;
    let seconds = wait_in(error["message"].as_str()?)?;
    // The middleware cuts this field to the longest header, since Cooper may make the header from it.
    if error["retryAfter"].is_null() || error["retryAfter"] == LONGEST_RETRY_AFTER {
        error["retryAfter"] = seconds.into();
    }
    Some((seconds.min(LONGEST_RETRY_AFTER), serde_json::to_vec(&json).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_is_the_last_whole_number_of_seconds() {
        assert_eq!(wait_in("Try again in 1s. Try again in 45s. Try again in a while."), Some(45));
        for odd in ["+5", "-5", "1.5", "", "1234567890123456", "５"] {
            assert_eq!(wait_in(&format!("Try again in {odd}s.")), None, "{odd}");
        }
    }

    #[test]
    fn a_retry_after_that_cooper_gave_is_kept() {
        let body = br#"{"error":{"code":"RATE_LIMITED","message":"Try again in 45s.","retryAfter":44}}"#;
        assert_eq!(complete(body), Some((45, body.to_vec())));
    }
}
