//! The fuzz targets' way to requests and to the config.

use axum::http::Request;

use super::{kops, request};
use crate::issuer::{Csr, Wanted};
use crate::pki;

pub fn csr(data: &[u8]) {
    for csr in [data, pki::pem_block("CERTIFICATE REQUEST", data).as_bytes()].map(Csr::parse).into_iter().flatten() {
        assert_eq!(Csr::parse(csr.pem().as_bytes()).unwrap().key_sha256(), csr.key_sha256());
    }
}

/// As a JSON body, and as lines of a URI, a join secret and a body.
pub fn request(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let mut lines = text.splitn(3, '\n');
    let [uri, secret, body] = [(); 3].map(|()| lines.next().unwrap_or_default());
    let head = Request::post(uri).header("join-secret", secret).body(()).map(|request| request.into_parts().0);
    let by_curl = head.ok().and_then(|head| request::from_parts(&head, body).ok());
    for request in request::from_json(&text).into_iter().chain(by_curl) {
        let _ = (Wanted::of(&request), request.binding("prod"));
    }
    let _ = (request::secret_from_json(&text), kops::document(body));
}

pub fn config(data: &[u8]) {
    crate::config::review(&String::from_utf8_lossy(data));
}
