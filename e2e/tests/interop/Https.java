import java.io.BufferedReader;
import java.io.File;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.Socket;
import java.security.KeyStore;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.SSLContext;
import javax.net.ssl.SSLServerSocket;
import javax.net.ssl.TrustManagerFactory;

/** Reads its stores once, and answers every client that has a certificate. */
public class Https {
    public static void main(String[] arguments) throws Exception {
        char[] password = {};
        KeyManagerFactory keys = KeyManagerFactory.getInstance("PKIX");
        keys.init(KeyStore.getInstance(new File("/tls/keystore.p12"), password), password);
        TrustManagerFactory trust = TrustManagerFactory.getInstance("PKIX");
        trust.init(KeyStore.getInstance(new File("/tls/truststore.p12"), password));
        SSLContext context = SSLContext.getInstance("TLS");
        context.init(keys.getKeyManagers(), trust.getTrustManagers(), null);

        int port = Integer.parseInt(arguments[0]);
        SSLServerSocket server = (SSLServerSocket) context.getServerSocketFactory().createServerSocket(port);
        server.setNeedClientAuth(true);
        while (true) {
            try (Socket client = server.accept()) {
                new BufferedReader(new InputStreamReader(client.getInputStream())).readLine();
                client.getOutputStream().write("HTTP/1.0 200 OK\r\n\r\n".getBytes());
            } catch (IOException refusedOrProbe) {
                // The client has been told.
            }
        }
    }
}
