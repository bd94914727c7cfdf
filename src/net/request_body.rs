//! Reads a request's body, within limits on its size and on the time that it takes.

use std::time::Duration;

use axum::BoxError;
use axum::body::{Body, HttpBody};
use futures::StreamExt;
use http_body_util::{BodyExt, LengthLimitError, Limited};

use crate::wire::{Reason, Refusal};

const LARGEST_BODY: usize = 64 << 10;

pub async fn read_body(body: Body, timeout: Duration) -> Result<String, Refusal> {
    let too_large = || Refusal::new(Reason::TooLarge, "The body is larger than 64 KiB.");
    let cut_short = || Refusal::new(Reason::RequestTimeout, "The body did not arrive whole and in time. Try again.");
    // A Content-Length that is too large is refused before any of the body is sent.
    if body.size_hint().lower() > LARGEST_BODY as u64 {
        return Err(too_large());
    }
    let read = async {
        // Each piece is copied and dropped, because a piece of even one byte keeps a whole read buffer in memory.
        let mut bytes = Vec::with_capacity(usize::try_from(body.size_hint().lower()).unwrap_or_default());
        let mut pieces = Limited::new(body, LARGEST_BODY).into_data_stream();
        while let Some(piece) = pieces.next().await {
            let refusal =
                |error: BoxError| if error.is::<LengthLimitError>() { too_large() } else { cut_short().because(error) };
            bytes.extend_from_slice(&piece.map_err(refusal)?);
        }
        String::from_utf8(bytes).map_err(|_| Refusal::malformed("The body is not UTF-8 text."))
    };
    tokio::time::timeout(timeout, read).await.map_err(|_| cut_short())?
}

#[cfg(test)]
mod tests {
    use futures::stream;

    use super::*;

    async fn reason(sizes: &'static [usize], then_hangs: bool) -> Option<Reason> {
        let chunks = stream::iter(sizes).map(|size| Ok::<_, std::io::Error>(vec![b'a'; *size]));
        let body = Body::from_stream(chunks.chain(stream::pending().take(then_hangs.into())));
        read_body(body, Duration::from_secs(10)).await.err().map(|refusal| refusal.reason)
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_with_no_stated_length_is_held_to_the_size_and_the_time() {
        assert_eq!(reason(&[LARGEST_BODY], false).await, None);
        assert_eq!(reason(&[LARGEST_BODY, 1], true).await, Some(Reason::TooLarge));
        assert_eq!(reason(&[1], true).await, Some(Reason::RequestTimeout));
    }
}
