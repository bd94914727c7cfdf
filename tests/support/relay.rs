//! A TCP relay that a test can freeze, to stand between a server and something that it depends on.

use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::double::RUNTIME;

pub struct Relay {
    pub url: String,
    /// One for each connection: whether its replies are held back.
    holds: Arc<Mutex<Vec<watch::Sender<bool>>>>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    pub fn start(url: &str) -> Self {
        let target = url.trim_start_matches("https://").to_owned();
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let holds = Arc::new(Mutex::new(Vec::new()));
        let all = Arc::clone(&holds);
        let task = RUNTIME.spawn(async move {
            loop {
                let (mut from_client, mut to_client) = listener.accept().await.unwrap().0.into_split();
                let (mut from_target, mut to_target) = TcpStream::connect(&target).await.unwrap().into_split();
                let (hold, mut is_held) = watch::channel(false);
                all.lock().unwrap().push(hold.clone());
                tokio::spawn(async move {
                    let mut buffer = vec![0; 1 << 16];
                    while let Ok(length @ 1..) = from_client.read(&mut buffer).await
                        && to_target.write_all(&buffer[..length]).await.is_ok()
                    {
                        hold.send_replace(false);
                    }
                });
                tokio::spawn(async move {
                    let mut buffer = vec![0; 1 << 16];
                    while let Ok(length @ 1..) = from_target.read(&mut buffer).await
                        && is_held.wait_for(|is_held| !is_held).await.is_ok()
                        && to_client.write_all(&buffer[..length]).await.is_ok()
                    {}
                });
            }
        });
        Self { url, holds, _task: AbortOnDropHandle::new(task) }
    }

    /// Holds back replies on each open connection until its client sends something. A watch never does, so it stays
    /// frozen.
    pub fn freeze(&self, is_frozen: bool) {
        for hold in self.holds.lock().unwrap().iter() {
            hold.send_replace(is_frozen);
        }
    }
}
