//! One fetch of a bundle endpoint.

use bytes::Bytes;
use http::{Request, Response, header::LOCATION};
use keyrail_pki::Certificate;
use keyrail_spiffe::{Bundle, Parsed};
use url::Url;

use crate::{
    backend::auto_tls::remote::Endpoint,
    https::{Client, Peer, Unreachable},
};

/// Room for about a hundred CAs.
const LARGEST: usize = 128 << 10;
const MOST_REDIRECTS: usize = 3;

/// The bundle as it was sent, and what it holds. No error quotes the answer, since a redirect could
/// lead anywhere.
pub async fn bundle(
    endpoint: &Endpoint,
    cas: Option<&[Certificate]>,
) -> Result<(Bytes, Parsed), String> {
    let peer = Peer {
        cas,
        spiffe_id: endpoint.spiffe_id.as_ref(),
        name: endpoint.server_name.as_ref(),
    };
    let text = get(&peer, endpoint.url.clone()).await.map_err(|Unreachable(cause)| {
        match (cause.contains("is not from a CA"), cas) {
            (true, None) => "its certificate is not from a public CA: set serverCa, and for an SVID also spiffeId".to_owned(),
            (true, _) if endpoint.is_self_serving() => {
                "its certificate is from no CA that is known here: put its present CAs into serverCa".to_owned()
            }
            _ => cause,
        }
    })?;
    let parsed = Bundle::parse(&text).map_err(|fault| fault.to_string())?;
    let needs_ca = endpoint.domain.is_none() || endpoint.is_self_serving();
    if needs_ca && parsed.bundle.x509_authorities.is_empty() {
        return Err("its bundle has no CA".to_owned());
    }
    Ok((text, parsed))
}

async fn get(peer: &Peer<'_>, mut url: Url) -> Result<Bytes, Unreachable> {
    let client = Client::new(peer)?;
    for _ in 0..=MOST_REDIRECTS {
        let request = Request::get(&url[..url::Position::AfterQuery]);
        let answer = client.send(request, String::new(), LARGEST).await?;
        if answer.status().is_success() {
            return Ok(answer.into_body());
        }
        url = next(&url, &answer)?;
    }
    Err(Unreachable(format!(
        "it redirects more than {MOST_REDIRECTS} times"
    )))
}

fn next(url: &Url, answer: &Response<Bytes>) -> Result<Url, Unreachable> {
    let location = answer
        .headers()
        .get(LOCATION)
        .filter(|_| answer.status().is_redirection());
    match location.and_then(|it| url.join(it.to_str().ok()?).ok()) {
        Some(next) if next.scheme() == "https" => Ok(next),
        Some(_) => Err(Unreachable(
            "it redirects to a URL without https, which is not followed".to_owned(),
        )),
        None => Err(Unreachable(format!("it answers {}", answer.status()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_redirect_to_https_is_followed() {
        let url = Url::parse("https://b.example/old/bundle").unwrap();
        for (status, location, wanted) in [
            (302, "https://c.example/", "https://c.example/"),
            (308, "../new", "https://b.example/new"),
            (301, "http://b.example/", "without https"),
            (301, "file:///etc/passwd", "without https"),
            (404, "https://c.example/", "it answers 404 Not Found"),
        ] {
            let answer = Response::builder()
                .status(status)
                .header(LOCATION, location);
            let found = next(&url, &answer.body(Bytes::new()).unwrap());
            let found = found.map_or_else(|it| it.0, String::from);
            assert!(found.contains(wanted), "{found}");
        }
    }
}
