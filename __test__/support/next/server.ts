// A stand-in for next/server. Next 16 goes on to the route when the proxy's response has this header.
export class NextResponse extends Response {
  static next(): NextResponse {
    return new NextResponse(null, { headers: { "x-middleware-next": "1" } });
  }
}
