//! A unary gRPC method, written as tonic's generator would write it.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::task::{Context, Poll};

use conga::bytes::Bytes;
use tonic::codegen::{BoxFuture, Service, http};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity, Server, ServerTlsConfig};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;

use crate::{Echo, Result, measure, patiently};

/// HTTP/2's default windows would hold the large payloads back.
const WINDOW: u32 = 16 << 20;

#[derive(Clone, prost::Message)]
struct Ping {
    #[prost(bytes = "bytes", tag = "1")]
    payload: Bytes,
}

#[derive(Clone)]
struct Mirror;

impl tonic::server::UnaryService<Ping> for Mirror {
    type Response = Ping;
    type Future = Ready<std::result::Result<Response<Ping>, Status>>;

    fn call(&mut self, request: Request<Ping>) -> Self::Future {
        ready(Ok(Response::new(request.into_inner())))
    }
}

impl Service<http::Request<tonic::body::Body>> for Mirror {
    type Response = http::Response<tonic::body::Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<std::result::Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<tonic::body::Body>) -> Self::Future {
        Box::pin(async {
            Ok(tonic::server::Grpc::new(ProstCodec::<Ping, Ping>::default()).unary(Mirror, request).await)
        })
    }
}

impl Echo for tonic::client::Grpc<Channel> {
    async fn ask(&mut self, payload: &Bytes) -> Result<impl AsRef<[u8]>> {
        self.ready().await?;
        let (ping, path) = (Ping { payload: payload.clone() }, http::uri::PathAndQuery::from_static("/Echo/Ping"));
        Ok(self.unary(Request::new(ping), path, ProstCodec::<Ping, Ping>::default()).await?.into_inner().payload)
    }
}

pub async fn play(is_encrypted: bool, serves: bool, port: u16) -> Result<()> {
    let (certificate, secret) = (std::env::var("CERTIFICATE")?, std::env::var("SECRET")?);
    if serves {
        let mut server = Server::builder().initial_stream_window_size(WINDOW).initial_connection_window_size(WINDOW);
        if is_encrypted {
            server = server.tls_config(ServerTlsConfig::new().identity(Identity::from_pem(certificate, secret)))?;
        }
        return Ok(server.serve(([127, 0, 0, 1], port).into(), Mirror).await?);
    }
    let endpoint = Channel::from_shared(format!("{}://127.0.0.1:{port}", if is_encrypted { "https" } else { "http" }))?;
    let mut endpoint = endpoint.initial_stream_window_size(WINDOW).initial_connection_window_size(WINDOW);
    if is_encrypted {
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(certificate)).domain_name("localhost");
        endpoint = endpoint.tls_config(tls)?;
    }
    measure(tonic::client::Grpc::new(patiently(async || Ok(endpoint.connect().await?)).await?)).await
}
