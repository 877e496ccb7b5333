//! The latest answers, which all clients share. However many ask, a page is made again only once it has expired.

use hyper::body::Bytes;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use tokio::sync::watch;

/// After that a client gets the page before, well within a scraper's usual timeout of ten seconds.
const LONGEST_WAIT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub enum Page {
    Metrics,
    Profile,
}

#[derive(Clone)]
struct Edition {
    /// `None` while there is nothing to show.
    body: Option<Bytes>,
    expires: Instant,
    is_ordered: bool,
}

pub struct Pages {
    editions: [watch::Sender<Edition>; 2],
    orders: mpsc::Sender<Page>,
}

impl Pages {
    /// The receiver is told of each page that is wanted anew, and must publish it.
    pub fn new() -> (Arc<Self>, mpsc::Receiver<Page>) {
        let (orders, receiver) = mpsc::channel();
        let blank = || watch::Sender::new(Edition { body: None, expires: Instant::now(), is_ordered: false });
        (Arc::new(Self { editions: [blank(), blank()], orders }), receiver)
    }

    pub async fn get(&self, page: Page) -> Option<Bytes> {
        let edition = &self.editions[page as usize];
        edition.send_if_modified(|edition| {
            if !edition.is_ordered && edition.expires <= Instant::now() {
                edition.is_ordered = self.orders.send(page).is_ok();
            }
            false
        });
        let _ = tokio::time::timeout(LONGEST_WAIT, edition.subscribe().wait_for(|it| !it.is_ordered)).await;
        edition.borrow().body.clone()
    }

    pub fn publish(&self, page: Page, body: Option<Vec<u8>>, expires: Instant) {
        self.editions[page as usize].send_replace(Edition { body: body.map(Bytes::from), expires, is_ordered: false });
    }
}
