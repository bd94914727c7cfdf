//! A real HTTP server whose answers a test writes.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use axum::serve::Listener;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio_util::task::AbortOnDropHandle;

use super::pki::Pair;

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub struct Double {
    pub url: String,
    _task: AbortOnDropHandle<()>,
}

/// Gives a status and the rest of a response. It may block.
pub trait Answer<R>: Fn(&Parts, String) -> (u16, R) + Send + Sync + 'static {}

impl<R, F: Fn(&Parts, String) -> (u16, R) + Send + Sync + 'static> Answer<R> for F {}

impl Double {
    pub fn start<R: IntoResponse + Send + 'static>(host: &str, answer: impl Answer<R>) -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind((host, 0))).unwrap();
        Self::serve(format!("http://{}", listener.local_addr().unwrap()), listener, answer)
    }

    pub fn start_tls<R: IntoResponse + Send + 'static>(identity: &Pair, answer: impl Answer<R>) -> Self {
        Self::start_mutual_tls(identity, None, answer)
    }

    /// With `client_ca`, it takes only clients that have a certificate from that.
    pub fn start_mutual_tls<R: IntoResponse + Send + 'static>(
        identity: &Pair,
        client_ca: Option<&Pair>,
        answer: impl Answer<R>,
    ) -> Self {
        Self::start_tls_at("127.0.0.1:0", identity, client_ca, answer)
    }

    pub fn start_tls_at<R: IntoResponse + Send + 'static>(
        address: &str,
        identity: &Pair,
        client_ca: Option<&Pair>,
        answer: impl Answer<R>,
    ) -> Self {
        let clients = client_ca.map_or_else(WebPkiClientVerifier::no_client_auth, |ca| {
            let mut roots = rustls::RootCertStore::empty();
            roots.add(CertificateDer::from_pem_file(&ca.cert).unwrap()).unwrap();
            WebPkiClientVerifier::builder_with_provider(
                roots.into(),
                rustls::crypto::aws_lc_rs::default_provider().into(),
            )
            .build()
            .unwrap()
        });
        let chain = vec![CertificateDer::from_pem_file(&identity.cert).unwrap()];
        let key = PrivateKeyDer::from_pem_file(&identity.key).unwrap();
        let config = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(clients)
            .with_single_cert(chain, key)
            .unwrap();
        let listener = RUNTIME.block_on(TcpListener::bind(address)).unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        Self::serve(url, TlsListener(listener, Arc::new(config).into()), answer)
    }

    fn serve<R: IntoResponse + Send + 'static>(
        url: String,
        listener: impl Listener<Addr = SocketAddr>,
        answer: impl Answer<R>,
    ) -> Self {
        let answer = Arc::new(answer);
        let router = Router::new().fallback(async move |request: Request| {
            let (head, body) = request.into_parts();
            let body = String::from_utf8_lossy(&axum::body::to_bytes(body, usize::MAX).await.unwrap()).into_owned();
            let (status, reply) = tokio::task::spawn_blocking(move || answer(&head, body)).await.unwrap();
            (StatusCode::from_u16(status).unwrap(), reply)
        });
        Self {
            url,
            _task: AbortOnDropHandle::new(RUNTIME.spawn(async { axum::serve(listener, router).await.unwrap() })),
        }
    }
}

struct TlsListener(TcpListener, tokio_rustls::TlsAcceptor);

impl Listener for TlsListener {
    type Io = tokio_rustls::server::TlsStream<tokio::net::TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (stream, address) = self.0.accept().await.unwrap();
            if let Ok(stream) = self.1.accept(stream).await {
                return (stream, address);
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.0.local_addr()
    }
}

pub fn header<'a>(head: &'a Parts, name: &str) -> &'a str {
    head.headers.get(name).map_or("", |value| value.to_str().unwrap())
}

/// The pairs of a query or a form.
pub fn pairs(text: &str) -> Vec<(String, String)> {
    reqwest::Url::parse(&format!("http://x/?{text}")).unwrap().query_pairs().into_owned().collect()
}
