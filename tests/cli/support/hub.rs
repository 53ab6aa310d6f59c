//! A Hub on the loopback interface, which serves one repository and fails on request.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tiny_http::{Header, Request, Response, Server};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const PAGE: usize = 4;

/// A request for a file.
#[derive(Clone, Debug)]
pub struct Seen {
    pub file: String,
    pub from: usize,
    /// Whether it asks for the start of a file only, as a header read does.
    pub is_peek: bool,
    pub token: Option<String>,
}

pub enum Answer {
    Normal,
    Status(u16),
    /// Only the first half of what was asked for.
    Half,
    Corrupt,
    IgnoringRange,
    /// A status with headers.
    With(u16, Vec<(&'static str, String)>),
}

pub struct Hub {
    server: Arc<Server>,
    seen: Arc<Mutex<Vec<Seen>>>,
}

impl Hub {
    /// Serves `files` as the model `org/model` and as the dataset `org/data`. `answer` also gets the number of earlier downloads of the same file.
    pub fn serve(
        files: BTreeMap<String, Vec<u8>>,
        answer: impl Fn(&Seen, usize) -> Answer + Send + Sync + 'static,
    ) -> Self {
        let hub = Self { server: Arc::new(Server::http("127.0.0.1:0").unwrap()), seen: Arc::default() };
        let server = hub.server.clone();
        let seen = hub.seen.clone();
        let endpoint = hub.endpoint();
        thread::spawn(move || {
            let state = State { files, seen, endpoint, answer: &answer };
            thread::scope(|scope| {
                server.incoming_requests().for_each(|request| _ = scope.spawn(|| state.respond(request)))
            });
        });
        hub
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.server.server_addr())
    }

    /// The requests since the last call.
    pub fn take_seen(&self) -> Vec<Seen> {
        std::mem::take(&mut self.seen.lock().unwrap())
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

struct State<'a> {
    files: BTreeMap<String, Vec<u8>>,
    seen: Arc<Mutex<Vec<Seen>>>,
    endpoint: String,
    answer: &'a (dyn Fn(&Seen, usize) -> Answer + Sync),
}

type Reply = Response<std::io::Cursor<Vec<u8>>>;

impl State<'_> {
    fn respond(&self, mut request: Request) {
        let url = request.url().replace("%20", " ");
        let url =
            url.replace("/api/datasets/org/data", "/api/models/org/model").replace("/datasets/org/data", "/org/model");
        let reply = if url == "/oauth/token" {
            let mut form = String::new();
            request.as_reader().read_to_string(&mut form).unwrap();
            assert!(form.contains("grant_type=refresh_token&refresh_token=first"), "{form}");
            Response::from_string(
                json!({"access_token": "fresh", "refresh_token": "second", "expires_in": 999_999}).to_string(),
            )
        } else if ["main", "refs%2Fpr%2F1", COMMIT]
            .iter()
            .any(|name| url == format!("/api/models/org/model/revision/{name}"))
        {
            Response::from_string(json!({"sha": COMMIT}).to_string())
        } else if url.starts_with(&format!("/api/models/org/model/tree/{COMMIT}?")) {
            self.listing(url.split_once("cursor=").map_or(0, |(_, cursor)| cursor.parse().unwrap()))
        } else if let Some(file) = url.strip_prefix(&format!("/org/model/resolve/{COMMIT}/")) {
            self.file(&request, file)
        } else {
            Response::from_string("not found").with_status_code(404)
        };
        request.respond(reply).ok();
    }

    fn listing(&self, cursor: usize) -> Reply {
        let entries = self.files.iter().skip(cursor).take(PAGE).map(|(path, data)| {
            let oid =
                hex::encode(Sha1::new_with_prefix(format!("blob {}\0", data.len())).chain_update(data).finalize());
            let lfs = path
                .ends_with(".safetensors")
                .then(|| json!({"oid": hex::encode(Sha256::digest(data)), "size": data.len()}));
            json!({"type": "file", "path": path, "size": data.len(), "oid": oid, "lfs": lfs})
        });
        let mut reply = Response::from_string(json!(entries.collect::<Vec<_>>()).to_string());
        if cursor + PAGE < self.files.len() {
            let link = format!(
                "<{}/api/models/org/model/tree/{COMMIT}?cursor={}>; rel=\"next\"",
                self.endpoint,
                cursor + PAGE
            );
            reply.add_header(Header::from_bytes("Link", link).unwrap());
        }
        reply
    }

    fn file(&self, request: &Request, file: &str) -> Reply {
        let header = |name| {
            request.headers().iter().find(|header| header.field.equiv(name)).map(|header| header.value.to_string())
        };
        let data = &self.files[file];
        let range = header("Range").map(|range| {
            let (from, to) = range["bytes=".len()..].split_once('-').unwrap();
            from.parse::<usize>().unwrap()..to.parse::<usize>().unwrap() + 1
        });
        let from = range.as_ref().map_or(0, |range| range.start);
        let seen =
            Seen { file: file.to_owned(), from, is_peek: range.is_some() && from == 0, token: header("Authorization") };
        let mut log = self.seen.lock().unwrap();
        let earlier = log.iter().filter(|earlier| earlier.file == file && !earlier.is_peek).count();
        log.push(seen.clone());
        drop(log);

        let (status, mut body) = range.map_or((200, data.clone()), |range| (206, data[range].to_vec()));
        match (self.answer)(&seen, earlier) {
            Answer::Normal => {}
            Answer::Status(status) => return Response::from_string("an error page").with_status_code(status),
            Answer::With(status, headers) => {
                let reply = Response::from_string("").with_status_code(status);
                let add = |reply: Reply, (name, value)| {
                    reply.with_header(Header::from_bytes::<&str, String>(name, value).unwrap())
                };
                return headers.into_iter().fold(reply, add);
            }
            Answer::Half => body.truncate(body.len() / 2),
            Answer::Corrupt => *body.last_mut().unwrap() ^= 1,
            Answer::IgnoringRange => return Response::from_data(data.clone()),
        }
        Response::from_data(body).with_status_code(status)
    }
}

/// Speaks SOCKS 5 and HTTP's `CONNECT`, and leads every connection to `hub`. Gives its address and a count of them.
pub fn proxy_to(hub: &Hub) -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let connections = Arc::new(AtomicUsize::new(0));
    let counter = connections.clone();
    let target = hub.server.server_addr().to_string();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            counter.fetch_add(1, Ordering::SeqCst);
            let server = TcpStream::connect(&target).unwrap();
            thread::spawn(move || tunnel(&client, &server));
        }
    });
    (address, connections)
}

fn tunnel(mut client: &TcpStream, mut server: &TcpStream) -> io::Result<()> {
    let mut greeting = [0; 1024];
    let mut length = client.read(&mut greeting)?;
    if greeting[0] == 5 {
        client.write_all(&[5, 0])?;
        assert!(client.read(&mut greeting)? > 0);
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    } else {
        while !greeting[..length].ends_with(b"\r\n\r\n") {
            length += client.read(&mut greeting[length..])?;
        }
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    }
    thread::scope(|scope| {
        scope.spawn(move || io::copy(&mut server, &mut client));
        io::copy(&mut client, &mut server).ok();
        server.shutdown(Shutdown::Both)
    })
}
